# Truncated backpropagation as in Baker et al., 2019 (arXiv 1909.07528, appendix B.5), at a thousandth of the size.
# Advantages run over windows of 160 steps, which begin wherever the environment paused. Each window is cut into
# 16 chunks of 10 steps, and each chunk starts from the recurrent state that the runner stored.
algorithm: ppo
env: Pendulum-v1
env_config: {max_episode_steps: 1000}
horizon: 800
steps: 64000

# 20 fragments fill a batch, though 6 environments do not divide it: they take turns.
num_env_runners: 2
num_envs_per_env_runner: 3
rollout_fragment_length: 160
batch_mode: truncate_episodes
train_batch_size: 3200
fewest_episodes: false  # true fills each batch from one environment, fragment after fragment

model: {fcnet_hiddens: [64], use_lstm: true, lstm_cell_size: 64, max_seq_len: 10}
minibatch_chunks: 64    # of the batch's 320
num_epochs: 10

gamma: 0.9
lr: 1e-3
normalize_rewards: true
