# Seconds of training, for tests. Nothing groks, and every figure is stamped as meaningless.
base: quick
meaningless: true
seeds: [0, 1]
text_tasks: [text_add, node_degree, cycle_check]
permuted: 4

p: 11
width: 16
batch_size: 32
eval_every: 5
max_steps: 15
transfer_steps: 10
train_graphs: 8
test_graphs: 8

per_task:
  permutations_lora: {batch_size: 2, max_steps: 1}

examples: 16
directions: 2
trace_every: 15
llama_trace_every: 15
measure_alphas: [0.4, 1.0]
bound_steps: 4
spectrum_steps: 4
single_examples: 2
matrix_size: 20
matrix_steps: 8
matrix_probes: 2
matrix_seeds: 2
matrix_products: [8, 16]
coreset_batch: 8
population_lrs: [3e-3]
population_seeds: [0, 1]
population_steps: 10
population_max_loss: 100
image_lrs: [3e-3]
image_steps: 3
image_min_accuracy: 0
image_probes: 2
diagonal_models: 4
diagonal_features: 10
diagonal_examples: 6
diagonal_steps: 3000

contestants: [small_init, norm_clip]
search_trials: 2
search_steps: 5
race_steps: 5
race_eval_every: 5
