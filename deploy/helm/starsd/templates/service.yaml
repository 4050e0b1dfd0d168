# Headless: its name resolves to every replica, and the engines choose among them.
apiVersion: v1
kind: Service
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # `forget` must find a replica that is starting or draining. Engines use only those that answer.
  publishNotReadyAddresses: true
  selector:
    {{- include "starsd.selector" . | nindent 4 }}
  ports:
    - {name: drafts, port: 7400}
    - {name: http, port: 7401}
