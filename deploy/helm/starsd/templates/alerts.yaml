{{- if (.Values.alerts).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
    {{- include "starsd.labels" .Values.alerts.labels | indent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
