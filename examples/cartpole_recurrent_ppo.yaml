# CartPole with both velocities hidden, which takes a memory. With model.use_lstm=false the pole falls.
algorithm: ppo
env: replaystore/CartPoleNoVelocity-v1
steps: 100000

num_envs_per_env_runner: 8
rollout_fragment_length: 32
train_batch_size: 256
minibatch_size: 256
num_epochs: 10

gamma: 0.99
lambda: 0.95
lr: [[0, 1e-3], [100000, 0]]
clip_param: [[0, 0.2], [100000, 0]]
optimizer: {type: Adam, eps: 1e-5}
observation_filter: MeanStdFilter
normalize_rewards: true
model: {fcnet_hiddens: [], use_lstm: true, lstm_cell_size: 64, max_seq_len: 32, head_fcnet_hiddens: [64]}

# The return goes up and down on this task, so the run ends on a good evaluation.
evaluation_interval: 4
evaluation_duration: 20
stop: {evaluation/episode_reward_mean: 495}
