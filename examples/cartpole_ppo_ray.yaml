# PPO with its two runners as Ray actors. Needs the ray extra. With RAY_ADDRESS set they go to any node of that
# cluster; without it, Ray is started on this machine alone.
algorithm: ppo
env: CartPole-v1
steps: 100000

executor: ray
num_env_runners: 2
num_envs_per_env_runner: 4
rollout_fragment_length: 32
train_batch_size: 256
minibatch_size: 256
num_epochs: 20

gamma: 0.98
lambda: 0.8
lr: [[0, 1e-3], [100000, 0]]
clip_param: [[0, 0.2], [100000, 0]]
optimizer: {type: Adam, eps: 1.0e-5}
model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}

evaluation_interval: 10
stop: {evaluation/episode_reward_mean: 495}
