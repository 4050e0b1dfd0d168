{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ include "starsd.kind" . }}
    name: {{ include "starsd.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote .Values.autoscaling.metricName }}}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.targetLoad }}}
  behavior:
    # Each replica that leaves makes the others read its sessions again.
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
