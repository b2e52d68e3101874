description: Qwen2.5-1.5B learns school arithmetic from whether its final number is right; for a GPU
stages:
  grpo:
    kind: grpo
    model: Qwen/Qwen2.5-1.5B-Instruct
    data: {source: openai/gsm8k, name: main, columns: {prompt: question}}  # the column `answer` ends in the number
    rewards: [final_number]
    metrics: [final_number]  # of the greedy replies, as GSM8K is usually scored
    max_completion_length: 512
    lora: {}
    train: {max_steps: 300, per_device_train_batch_size: 128}  # 16 questions, with 8 samples each
