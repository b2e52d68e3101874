description: Our Transformer learns English to Spanish from Tatoeba, with a tokenizer of its own
stages:
  tokenizer:
    kind: tokenizer
    data: &tatoeba {source: ageron/tatoeba_mt_train, name: eng-spa, split: validation, eval_limit: 2000}
    vocab_size: 6000
  translate:
    kind: translation
    model:
      type: tuneline
      tokenizer: stage:tokenizer
      config: {hidden_size: 256, num_hidden_layers: 3, num_decoder_layers: 2, num_attention_heads: 4, intermediate_size: 768, max_position_embeddings: 256}
    data: *tatoeba
    train:
      num_train_epochs: 3  # minutes on a CPU; on a GPU, more epochs and a wider model go further
      per_device_train_batch_size: 128
      learning_rate: 2e-3
      warmup_steps: 300
      adam_beta2: 0.98
      weight_decay: 0.01
      label_smoothing_factor: 0.1
