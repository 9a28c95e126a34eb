model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: train.jsonl
output_dir: runs/zero3
zero_stage: 3
offload: optimizer
bf16: true
gradient_checkpointing: true
