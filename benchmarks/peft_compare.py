"""The usual check of a merge: python -m benchmarks.peft_compare BASE ADAPTER MERGED PROMPT"""

import gc
import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base, adapter, merged, prompt = sys.argv[1:]
inputs = AutoTokenizer.from_pretrained(merged)(prompt, return_tensors="pt")
with torch.no_grad():
    found = AutoModelForCausalLM.from_pretrained(merged, dtype="bfloat16")(**inputs).logits
    gc.collect()  # so that it holds one model at a time
    model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    wanted = PeftModel.from_pretrained(model, adapter)(**inputs).logits
print((found - wanted).float().square().mean().sqrt().item())
