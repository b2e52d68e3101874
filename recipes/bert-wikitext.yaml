description: A small BERT pretrained from fresh weights on WikiText-2
stages:
  mlm:
    kind: mlm
    model:
      type: bert
      tokenizer: google-bert/bert-base-uncased
      config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 512, max_position_embeddings: 128}
    data: {source: Salesforce/wikitext, name: wikitext-2-raw-v1}
    train: {num_train_epochs: 10, per_device_train_batch_size: 16, learning_rate: 1e-3, warmup_steps: 0.06, weight_decay: 0.01}
