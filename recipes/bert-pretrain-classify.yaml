description: A tokenizer, a small BERT and a classifier from IMDB alone, beside one that was not pretrained
stages:
  tokenizer:
    kind: tokenizer
    data: stanfordnlp/imdb
    vocab_size: 8000
    lowercase: true
  mlm:
    kind: mlm
    model: &bert
      type: modernbert  # with rotary positions it learns word order far sooner than `bert` does
      tokenizer: stage:tokenizer
      config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 384, max_position_embeddings: 256}
    data: {source: stanfordnlp/imdb, eval_limit: 1000}
    max_length: 256
    train: {num_train_epochs: 3, per_device_train_batch_size: 8, learning_rate: 2e-3, warmup_steps: 0.06, weight_decay: 0.01}
  pretrained: &classifier
    kind: classification
    model: stage:mlm
    data: stanfordnlp/imdb
    train: {num_train_epochs: 2, per_device_train_batch_size: 16, learning_rate: 3e-4, warmup_steps: 0.1, weight_decay: 0.01}
  from-scratch:
    <<: *classifier
    model: *bert
