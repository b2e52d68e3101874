description: A classifier learns what a good review is, and its verdict is the reward with which DistilGPT-2 learns to write one
stages:
  judge:
    kind: classification
    model: distilbert/distilbert-base-uncased
    data: {source: stanfordnlp/imdb, limit: 1000, eval_limit: 300}
    max_length: 128
    train: {num_train_epochs: 1, per_device_train_batch_size: 16, warmup_steps: 0.1}
  grpo:
    kind: grpo
    model: distilbert/distilgpt2
    data: {source: stanfordnlp/imdb, columns: {prompt: text}, limit: 400, eval_limit: 200}
    max_prompt_words: 8
    max_completion_length: 24
    rewards: [{model: stage:judge, label: pos}]
    beta: 0.04  # holds the text near DistilGPT-2's own
    train: {max_steps: 80, per_device_train_batch_size: 32, learning_rate: 8e-5}
