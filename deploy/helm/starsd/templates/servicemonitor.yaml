{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "starsd.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
