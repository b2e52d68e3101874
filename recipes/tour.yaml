description: Every kind of stage, on tiny models and shipped samples, with no network
stages:
  tokenizer:
    kind: tokenizer
    data: [sample:instructions, sample:reviews, sample:entities, sample:eng-spa]
    vocab_size: 1000
  mlm:
    kind: mlm
    model: &tiny
      type: tuneline
      tokenizer: stage:tokenizer
      config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128, max_position_embeddings: 128}
    data: [sample:instructions, sample:reviews]
    train: &quick {num_train_epochs: 8, per_device_train_batch_size: 16, learning_rate: 3e-3}
  classify:
    kind: classification
    model: stage:mlm
    data: sample:reviews
    train: *quick
  rate:
    kind: regression
    model: stage:mlm
    data: sample:ratings
    train: {<<: *quick, num_train_epochs: 4}
  tag:
    kind: tagging
    model: stage:mlm
    data: sample:entities
    train: *quick
  translate:
    kind: translation
    model: *tiny
    data: sample:eng-spa
    train: {<<: *quick, num_train_epochs: 30}
  summarize:
    kind: summarization
    model: *tiny
    data: {source: sample:instructions, columns: {document: output, summary: instruction}, eval_limit: 4}
    max_target_length: 16
    train: {<<: *quick, num_train_epochs: 1}
  clm:
    kind: clm
    model: *tiny
    data: sample:reviews
    train: *quick
  sft:
    kind: sft
    model: *tiny
    data: sample:instructions
    train: *quick
  dpo:
    kind: dpo
    model: stage:sft
    data: sample:preferences
    lora: {r: 4}
    train: {<<: *quick, num_train_epochs: 2}
  kto:
    kind: kto
    model: stage:sft
    data: {source: sample:preferences, eval_limit: 4}
    train: &brief {max_steps: 4, per_device_train_batch_size: 16, learning_rate: 1e-3}
  reward:
    kind: reward
    model: stage:sft
    data: sample:preferences
    train: {<<: *quick, num_train_epochs: 3}
  grpo:
    kind: grpo
    model: stage:sft
    data: sample:instructions
    rewards: [{model: stage:reward}, {regex: '\.$'}]
    max_completion_length: 16
    beta: 0.04
    train: *brief
  distill:
    kind: distill
    model: stage:clm
    teacher: stage:sft
    data: {source: sample:instructions, eval_limit: 4}
    train: *brief
  merge:
    kind: merge
    model: stage:dpo
