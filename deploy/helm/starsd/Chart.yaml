apiVersion: v2
name: starsd
description: One speculative-decoding draft service for a fleet of vLLM engines
type: application
version: 0.5.0
appVersion: "0.5.0"
kubeVersion: ">=1.25.0-0"
