"""PEFT's methods other than plain LoRA, and the variants of LoRA that change the base first."""
