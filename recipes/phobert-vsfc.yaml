description: PhoBERT finds the sentiment of Vietnamese students' feedback
stages:
  classify:
    kind: classification
    model: vinai/phobert-base  # needs pyvi: texts are word-segmented as PhoBERT's were
    data:
      source: uitnlp/vietnamese_students_feedback
      revision: refs/convert/parquet  # the main branch has only a loading script
      columns: {text: sentence, label: sentiment}
    train: {num_train_epochs: 2, per_device_train_batch_size: 32, learning_rate: 3e-5, warmup_steps: 0.1, weight_decay: 0.01}
