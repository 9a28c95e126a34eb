model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
after: [runs/stage1]
train_file: more.jsonl
output_dir: runs/stage2
lora: {r: 8, target_modules: [q_proj, v_proj]}
