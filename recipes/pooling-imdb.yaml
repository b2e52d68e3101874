description: Four ways to turn a text's vectors into one, side by side on IMDB
stages:
  tokenizer:
    kind: tokenizer
    data: stanfordnlp/imdb
    vocab_size: 8000
    lowercase: true
  cls: &classifier
    kind: classification
    model:
      type: tuneline
      tokenizer: stage:tokenizer
      config: &config {pooling: cls, hidden_size: 64, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 256, norm: post, final_norm: false}
    data: stanfordnlp/imdb
    max_length: 256
    train: {num_train_epochs: 2, per_device_train_batch_size: 32, learning_rate: 3e-3, warmup_steps: 0.1}
  mean:
    <<: *classifier
    model: {type: tuneline, tokenizer: "stage:tokenizer", config: {<<: *config, pooling: mean}}
  max:
    <<: *classifier
    model: {type: tuneline, tokenizer: "stage:tokenizer", config: {<<: *config, pooling: max}}
  attention:
    <<: *classifier
    model: {type: tuneline, tokenizer: "stage:tokenizer", config: {<<: *config, pooling: attention}}
