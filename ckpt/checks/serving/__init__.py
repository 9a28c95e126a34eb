"""Whether a model or an adapter will work in vLLM or llama.cpp, and with which flags."""

from ckpt.checks.serving.assessment import TARGETS, Serving, TargetName, assess

__all__ = ["TARGETS", "Serving", "TargetName", "assess"]
