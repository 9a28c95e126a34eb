"""The usual merge script: python -m benchmarks.peft_merge BASE ADAPTER OUTPUT"""

import sys

from peft import PeftModel
from transformers import AutoModelForCausalLM

base, adapter, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
