"""paddleformers' models on paged attention. Nothing here imports it until it is handed a model."""
