# Plain DQN with another optimizer, and a target network that is copied every 1,000 steps.
# To try several learning rates, add this to the command: 'lr={grid_search: [1e-4, 1e-3]}'
algorithm: dqn
env: CartPole-v1
framework: torch
seed: 0

optimizer: {type: AdamW, adam_epsilon: 1e-7}
lr: 1e-4
gamma: 0.99
train_batch_size: 128
td_error_loss_fn: huber
target_network_update_freq: 1000
rollout_fragment_length: auto
training_intensity: null

model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}
num_atoms: 1
noisy: false
dueling: false
double_q: false
n_step: 1

exploration_config: {type: EpsilonGreedy, initial_epsilon: 0.9, final_epsilon: 0.05, epsilon_timesteps: 100000}
replay_buffer_config: {type: MultiAgentReplayBuffer, capacity: 10000, replay_sequence_length: 1}

# There is no limit on steps: the run ends when its last 500 episodes average 475.
metrics_num_episodes_for_smoothing: 500
stop: {episode_reward_mean: 475}
