# Every method on a + b, trained from nothing in minutes. One seed: a demonstration, not evidence.
seeds: [0]
tasks: [add]
methods: [weight_decay, dropout, sam, frob_sam, nso, data_aug, mixup, grok_transfer, lihr_max, lihr_rand]
alphas: [0.2, 0.6]
text_tasks: [text_add, node_degree]
text_methods: [weight_decay, lihr_rand]
ood_tasks: [text_add]

p: 47
width: 64
batch_size: 256
lr: 3e-3  # three times that of `small`, for time alone; see docs/deviations.md
weight_decay: 1.0
alpha: 0.2
sigma: 0.02
eval_every: 25
max_steps: 2000

per_task:
  text:  # as in `small`
    <<: &language
      model: llama
      lr: 1e-3
      weight_decay: 0.5
      sigma: 0.01
      fixed_budget: true
    p: 31
    init_std: 0.113
    batch_size: 128
    alpha: 0.5
    candidates: 2
    max_steps: 800
    eval_every: 50
  graphs: {<<: *language, init_std: 0.1, batch_size: 32, micro_batch_size: 16, alpha: 0.8,
           test_graphs: 150, max_steps: 400, eval_every: 100}
  permutations: {layers: 1, lr: 5e-3, weight_decay: 0.5, sigma: 0.01, batch_size: 512,
                 max_steps: 1200, eval_every: 50}
  permutations_lora: {lora_rank: 8, lora_alpha: 16, lr: 1e-3, weight_decay: 0, sigma: 0.001,
                      batch_size: 4, max_steps: 10, eval_every: 10}

examples: 256
directions: 8
trace_every: 250
llama_trace_every: 400
measure_alphas: [0.2, 0.4, 0.6, 1.0]
bound_steps: 48
single_examples: 6
matrix_size: 500
matrix_seeds: 20
matrix_products: [12, 32, 100]
spectrum_steps: 20
spectrum_probes: 1
coreset_batch: 56
population_lrs: [2e-3, 3e-3]
population_methods: [weight_decay, lihr_rand]
population_seeds: [0]
population_steps: 450
population_max_loss: 0.2
image_lrs: [3e-3, 8e-3]
image_seeds: [0]
image_steps: 300
image_min_accuracy: 0.8
image_probes: 4
diagonal_models: 30

contestants: [adamw]
search_trials: 2
search_steps: 300
race_steps: 800
vary_init_std: [1]
vary_lr: [3e-3]
vary_train_fraction: [0.5]
confirmation_tasks: [mul]
