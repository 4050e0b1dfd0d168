{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "starsd.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would admit everyone, so an empty list makes no rule.
  ingress:
    {{- with .Values.networkPolicy.engines }}
    - from: {{ toJson . }}
      ports: [{port: drafts}]
    {{- end }}
    {{- with .Values.networkPolicy.engineNamespaces }}
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
          podSelector:
            matchLabels: {starsd-client: "true"}
      ports: [{port: drafts}]
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
