description: A Transformer of 101,258 parameters sorts eight digits, but only if it is told their positions
stages:
  digits:
    kind: tokenizer
    data: {source: "sample:sort-digits", limit: 1000}
    algorithm: wordlevel
    special_tokens: false
  sort: &sort
    kind: tagging
    model:
      type: tuneline
      tokenizer: stage:digits
      config: &config
        hidden_size: 64
        num_hidden_layers: 2
        num_attention_heads: 4
        intermediate_size: 256
        positions: sinusoidal
        final_norm: false
        init: xavier
        scale_embeddings: true
        dropout: 0.0
    data: sample:sort-digits
    train: {max_steps: 1500, per_device_train_batch_size: 128, learning_rate: 3e-3, warmup_steps: 100}
  no-positions:
    <<: *sort
    model: {type: tuneline, tokenizer: "stage:digits", config: {<<: *config, positions: none}}
