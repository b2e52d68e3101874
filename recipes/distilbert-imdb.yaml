description: DistilBERT tells good film reviews from bad ones
stages:
  classify:
    kind: classification
    model: distilbert/distilbert-base-uncased
    data: {source: stanfordnlp/imdb, limit: 4000, eval_limit: 3000}  # each split has 25,000
    max_length: 512  # a review's verdict is often at its end
    train: {num_train_epochs: 1, per_device_train_batch_size: 16, learning_rate: 5e-5, warmup_steps: 0.1, weight_decay: 0.01}
