# SAC with one update a step. To learn from a file as well, add: 'input={FILE: 0.5, sampler: 0.5}'
algorithm: sac
env: Pendulum-v1
steps: 20000

lr: 1e-3
train_batch_size: 256
num_steps_sampled_before_learning_starts: 100
model: {fcnet_hiddens: [256, 256]}

evaluation_interval: 1
