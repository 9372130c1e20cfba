task: opposites
dataset_path: json
dataset_kwargs:
  data_files:
    test: data/tasks/opposites.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The opposite of {{word}} is"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
