"""What vLLM accepts. Sources are files of its `vllm` package."""

from ckpt.checks.serving.rules import Requirements, Target
from ckpt.checks.serving.vllm import adapters, models

TARGET = Target(
    title="vLLM",
    version="0.36.0",
    model=Requirements(models.RULES, models.FLAGS, models.commands),
    adapter=Requirements(adapters.RULES, adapters.FLAGS, adapters.commands),
)
