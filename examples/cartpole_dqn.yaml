# DQN with prioritized replay from a store on disk. Kill it at any time, and run it again to go on.
algorithm: dqn
env: CartPole-v1
seed: 0
steps: 150000

lr: 2.3e-3
train_batch_size: 64
grad_clip: 10
n_step: 3
model: {fcnet_hiddens: [256, 256]}
exploration_config: {final_epsilon: 0.04, epsilon_timesteps: 8000}

# 128 updates after every 256 steps, against a target network that stays still through them.
rollout_fragment_length: 256
training_intensity: 32
target_network_update_freq: 256
num_steps_sampled_before_learning_starts: 1000

replay_buffer_config:
  prioritized_replay: true
  capacity: 100000

evaluation_interval: 2
evaluation_duration: 30
stop: {evaluation/episode_reward_mean: 495}
