apiVersion: v2
name: hooklatch
description: A webhook receiver that makes each business effect happen once
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep, which needs no shell in the image.
kubeVersion: ">=1.30.0-0"
