# Rainbow on Pong, with the settings of Hessel et al., 2018. Needs the atari extra, and in practice a GPU.
# The store keeps each grey frame once, compressed, and the sampler stacks four.
# Pong pays 1 or -1. For other games, add: clip_rewards=true
algorithm: dqn
env: ALE/Pong-v5
steps: 5000000
frame_stack: 4
num_gpus: 1

double_q: true
dueling: true
noisy: true
num_atoms: 51
n_step: 3
model: {fcnet_hiddens: [], head_fcnet_hiddens: [512]}
exploration_config: {initial_epsilon: 0, final_epsilon: 0}

lr: 6.25e-5
optimizer: {type: Adam, eps: 1.5e-4}
train_batch_size: 32
rollout_fragment_length: 4
target_network_update_freq: 8000
num_steps_sampled_before_learning_starts: 20000

replay_buffer_config:
  capacity: 1000000
  prioritized_replay: true
  prioritized_replay_alpha: 0.5
  prioritized_replay_beta: [[0, 0.4], [5000000, 1.0]]

min_sample_timesteps_per_iteration: 10000
evaluation_interval: 10
