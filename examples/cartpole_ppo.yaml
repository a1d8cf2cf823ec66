# PPO on 8 environments of 32 steps each, with the learning rate and the clip range falling to 0.
algorithm: ppo
env: CartPole-v1
steps: 100000

num_envs_per_env_runner: 8
rollout_fragment_length: 32
train_batch_size: 256
minibatch_size: 256
num_epochs: 20

gamma: 0.98
lambda: 0.8
lr: [[0, 1e-3], [100000, 0]]
clip_param: [[0, 0.2], [100000, 0]]
optimizer: {type: Adam, eps: 1e-5}
model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}

evaluation_interval: 20
