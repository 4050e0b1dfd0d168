{{- define "starsd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-starsd" .Release.Name) (contains "starsd" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "starsd.selector" -}}
app.kubernetes.io/name: starsd
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "starsd.metadata" -}}
name: {{ include "starsd.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "starsd.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
