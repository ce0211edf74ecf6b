"""Other tools: the Hugging Face Hub, Optuna, Weights & Biases and MLflow."""
