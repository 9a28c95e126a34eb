model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: train.csv
eval_file: eval.csv
columns: {prompt: ticket, response: reply}
output_dir: runs/full
num_train_epochs: 2
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
lr_scheduler_type: cosine
warmup_ratio: 0.03
bf16: true
gradient_checkpointing: true
save_minutes: 20
save_total_limit: 2
