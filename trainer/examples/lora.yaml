model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: train.jsonl
output_dir: runs/stage1
max_steps: 200
lora: {r: 16, lora_alpha: 32}
