"""FastDeploy's attention ops. fd_attention.ops has their public names."""
