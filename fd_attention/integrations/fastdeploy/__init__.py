"""Adapters to FastDeploy's conventions."""
