"""What llama.cpp converts and runs. Sources are files of its repository."""

from ckpt.checks.serving.llama_cpp import adapters, models
from ckpt.checks.serving.rules import Requirements, Target

TARGET = Target(
    title="llama.cpp",
    version="f5e6915c2",
    model=Requirements(models.RULES, models.FLAGS, models.commands),
    adapter=Requirements(adapters.RULES, adapters.FLAGS, adapters.commands),
)
