description: grpo-gsm8k with SmolLM2-135M, which is seldom right, and so also earns a little for writing a sum
stages:
  grpo:
    kind: grpo
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data: {source: openai/gsm8k, name: main, columns: {prompt: question}, limit: 200, eval_limit: 64}
    rewards: [final_number, {regex: '= \$?\d'}]
    reward_weights: [1, 0.2]
    max_completion_length: 64
    lora: {}
    train: {max_steps: 8, per_device_train_batch_size: 32, learning_rate: 3e-4}
