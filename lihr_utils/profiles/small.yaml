# Every table and figure of the paper, at a size that a few CPU cores can run.
seeds: [0, 1, 2]
ablation_seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
tasks: [add, mul, quad, sub, div, quad_asym]
methods: [weight_decay, dropout, sam, frob_sam, nso, data_aug, mixup, grok_transfer, lihr_max, lihr_rand]
curve_task: quad
alpha_tasks: [add, mul, quad]
alphas: [0.2, 0.4, 0.6, 0.8, 1.0]
text_tasks: [text_add, text_mul, text_quad, triangle_count, shortest_distance, node_degree,
             text_sub, text_div, text_quad_asym, max_flow, cycle_check]
text_methods: [weight_decay, dropout, sam, nso, grok_transfer, data_aug, lihr_max, lihr_rand]
ood_tasks: [text_add, text_mul, text_quad]

p: 47
width: 64
batch_size: 256
lr: 1e-3
weight_decay: 1.0
alpha: 0.2
sigma: 0.02
eval_every: 50
max_steps: 8000

per_task:
  # At the rate of the others, the quadratics alone would take half of this profile's time.
  quad: {lr: 5e-3}
  quad_asym: {lr: 5e-3}
  text:
    <<: &language
      model: llama
      weight_decay: 0.5  # the paper's product of rate and decay
      sigma: 0.01
      fixed_budget: true
    p: 31
    init_std: 0.113  # 0.02·√(2048 / width): each layer starts at the gain of Llama-3.2-1B
    batch_size: 128
    alpha: 0.5
    candidates: 2  # LIHR-MAX's m; see docs/deviations.md
    max_steps: 800
  graphs: {<<: *language, init_std: 0.1, batch_size: 32, micro_batch_size: 16, alpha: 0.8,
           max_steps: 3000, eval_every: 250}
  shortest_distance: &qwen {model: qwen3, eval_every: 500}
  triangle_count: *qwen
  max_flow: *qwen
  permutations: {layers: 1, lr: 3e-3, weight_decay: 0.5, sigma: 0.01, batch_size: 512,
                 max_steps: 4000, eval_every: 25}
  permutations_lora: {lora_rank: 8, lora_alpha: 16, weight_decay: 0, sigma: 0.001,
                      batch_size: 8, max_steps: 100, eval_every: 20}
  confirmation: {p: 97, width: 128, batch_size: 512}

trace_every: 500
llama_trace_every: 200
bound_steps: 96
single_examples: 24
matrix_size: 500
matrix_seeds: 20
matrix_products: [12, 24, 48, 100]
population_lrs: [1e-3, 2e-3, 3e-3]
population_steps: 1200
