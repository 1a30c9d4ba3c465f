"""The hosts: FastDeploy, paddleformers and Paddle's static graphs."""
