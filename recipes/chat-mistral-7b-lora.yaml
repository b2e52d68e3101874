description: Mistral-7B tuned on Alpaca and aligned on hh-rlhf with LoRA, then merged
stages:
  sft:
    kind: sft
    model: mistralai/Mistral-7B-v0.3
    data: {source: tatsu-lab/alpaca, eval_limit: 500}  # licensed for non-commercial use only
    max_length: 512
    lora: &lora {r: 16, lora_alpha: 32, target_modules: all-linear}
    train: {num_train_epochs: 1, per_device_train_batch_size: 16, learning_rate: 2e-4, warmup_steps: 0.03}
  dpo:
    kind: dpo
    model: stage:sft
    data: {source: Anthropic/hh-rlhf, limit: 20000, eval_limit: 500}
    max_length: 512
    beta: 0.1
    lora: *lora
    train: {num_train_epochs: 1, per_device_train_batch_size: 8, learning_rate: 2e-5, warmup_steps: 0.1}
  merge:
    kind: merge
    model: stage:dpo
