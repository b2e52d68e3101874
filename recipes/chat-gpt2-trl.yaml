description: GPT-2 tuned on Alpaca and aligned on hh-rlhf, with TRL's own trainers
stages:
  sft:
    kind: sft
    model: openai-community/gpt2
    data: {source: tatsu-lab/alpaca, eval_limit: 500}  # licensed for non-commercial use only
    max_length: 512
    engine: trl
    train: {num_train_epochs: 1, per_device_train_batch_size: 4, learning_rate: 5e-5}
  dpo:
    kind: dpo
    model: stage:sft
    data: {source: Anthropic/hh-rlhf, eval_limit: 500}
    max_length: 512
    engine: trl
    beta: 0.1
    train: {num_train_epochs: 1, per_device_train_batch_size: 4, learning_rate: 2e-5}
