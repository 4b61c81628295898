# The paper's settings (its Table 3 and Appendix B.1). docs/deviations.md says which are our choice.
seeds: [0, 1, 2]
ablation_seeds: [0, 1, 2, 3, 4, 5, 6, 7]
tasks: [add, mul, quad, sub, div, quad_asym]
methods: [weight_decay, dropout, sam, frob_sam, nso, data_aug, mixup, grok_transfer, lihr_max, lihr_rand]
curve_task: quad
alpha_tasks: [add, mul, quad]
alphas: [0.2, 0.4, 0.6, 0.8, 1.0]
text_tasks: [text_add, text_mul, text_quad, triangle_count, shortest_distance, node_degree,
             text_sub, text_div, text_quad_asym, max_flow, cycle_check]
text_methods: [weight_decay, dropout, sam, nso, grok_transfer, data_aug, lihr_max, lihr_rand]
ood_tasks: [text_add, text_mul, text_quad]

p: 97
width: 128
batch_size: 512
lr: 1e-4
weight_decay: 1.0
alpha: 0.2
sigma: 0.01
eval_every: 100
max_steps: 40000

per_task:
  mul: {embedding_rank: 8}  # GrokTransfer's MLP stalls at rank 4: see docs/deviations.md
  div: {embedding_rank: 8}
  quad: {max_steps: 80000, sam_max_steps: 120000}  # SAM takes 88,000 in the paper
  quad_asym: {max_steps: 150000}
  text: &large
    model: llama-3.2-1b
    lr: 5e-5
    weight_decay: 10
    alpha: 0.5
    max_steps: 10000
    eval_every: 250
    fixed_budget: true
    precision: bfloat16
    keep_weights: false  # they would take 15 GB a run
  graphs: {<<: *large, batch_size: 16, alpha: 0.8, max_steps: 5000}
  shortest_distance: &qwen
    model: Qwen/Qwen3-8B
    revision: b968826d9c46dd6066d109eabc6255188de91218
    lora_rank: 16
    lora_alpha: 128
    batch_size: 32
    eval_every: 1000
    micro_batch_size: 16
    gradient_checkpointing: true
  triangle_count: *qwen
  max_flow: *qwen
  # A Lanczos basis for a billion weights fits no GPU, so curvature is measured on this model.
  small_llama: {init_std: 0.08,  # 0.02·√(2048 / width)
                lr: 1e-3, weight_decay: 0.5, max_steps: 1000, eval_every: 50,
                precision: float32, keep_weights: true}
  permutations: {layers: 1, lr: 3e-3, weight_decay: 0.5, batch_size: 512,
                 max_steps: 4000, eval_every: 25}
  permutations_lora: {lora_rank: 8, lora_alpha: 16, lr: 1e-3, weight_decay: 0, sigma: 0.001,
                      batch_size: 8, max_steps: 100, eval_every: 20}

vary_lr: [1e-4, 1e-3, 1e-2]

# Other sizes are the defaults of profiles/curvature.py and profiles/leaderboard.py.
