# Headless: its name resolves to every ready replica, and the engines choose among them.
apiVersion: v1
kind: Service
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "starsd.selector" . | nindent 4 }}
  ports:
    - {name: drafts, port: 7400}
    - {name: http, port: 7401}
