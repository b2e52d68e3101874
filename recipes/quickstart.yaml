description: SmolLM2-135M learns to answer briefly and stop, from shipped samples, in minutes on a CPU
stages:
  sft:
    kind: sft
    model: HuggingFaceTB/SmolLM2-135M
    data: sample:instructions
    prompts: ["How do I make a cup of tea?"]
    train: {num_train_epochs: 2, per_device_train_batch_size: 8, learning_rate: 1e-4, warmup_steps: 0.1}
  dpo:
    kind: dpo
    model: stage:sft
    data: sample:preferences
    prompts: ["How do I make a cup of tea?"]
    train: {num_train_epochs: 1, per_device_train_batch_size: 8, learning_rate: 5e-6}
