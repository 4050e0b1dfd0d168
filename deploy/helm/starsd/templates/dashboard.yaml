{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
    {{- include "starsd.labels" .Values.dashboard.labels | indent 4 }}
data:
  starsd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
