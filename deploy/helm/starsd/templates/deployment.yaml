{{- if not (or .Values.keys.secretName .Values.keys.insecure) }}
{{- fail "The service sees every prompt. Set keys.secretName (see `starsd keygen`), or keys.insecure=true." }}
{{- end }}
{{- if eq (.Values.memoryOnly | default false) (not (empty .Values.model)) }}
{{- fail "Set either model, or memoryOnly=true." }}
{{- end }}
{{- $hasState := (.Values.stateVolume).enabled }}
{{- if and $hasState (pick .Values.options "state-dir" "state_dir" | values | compact) }}
{{- fail "stateVolume sets the folder. Set options.state-dir to null." }}
{{- end }}
apiVersion: apps/v1
kind: {{ include "starsd.kind" . }}
metadata:
  {{- include "starsd.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  # Engines take some seconds to find a new replica through DNS.
  minReadySeconds: 10
  {{- if $hasState }}
  serviceName: {{ include "starsd.name" . }}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ quote .Values.stateVolume.size }}}
        {{- with .Values.stateVolume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- else }}
  strategy:
    rollingUpdate: {{ include "starsd.rollingUpdate" . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "starsd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "starsd.selector" . | nindent 8 }}
        {{- $own := omit (.Values.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
        {{- include "starsd.labels" $own | indent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainTimeoutSeconds 10 }}
      {{- /* An upgrade with --reuse-values has no podSecurityContext. */}}
      {{- $user := .Values.podSecurityContext | default (dict "runAsUser" 10001 "fsGroup" 10001) }}
      {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      securityContext: {{ mergeOverwrite $restricted $user | toJson }}
      {{- range $name := list "serviceAccountName" "priorityClassName" "runtimeClassName" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{ quote . }}
      {{- end }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "starsd.selector" . | nindent 14 }}
      containers:
        - name: starsd
          {{- if .Values.image.digest }}
          image: {{ printf "%s@%s" .Values.image.repository .Values.image.digest | quote }}
          {{- else }}
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if kindIs "slice" (.Values.model | default "") }}
            {{- range .Values.model }}
            - {{ quote . }}
            {{- end }}
            {{- else }}
            - {{ .Values.model | default "--memory-only" | quote }}
            {{- end }}
            - --drain-timeout-s={{ .Values.drainTimeoutSeconds }}
            - {{ ternary "--keys=/keys" "--insecure" (ne .Values.keys.secretName "") }}
            {{- if $hasState }}
            - --state-dir=/state/starsd
            {{- end }}
            {{- range $name, $value := .Values.options }}
            {{- if kindIs "bool" $value }}
            - --{{ ternary "" "no-" $value }}{{ $name }}
            {{- else if not (kindIs "invalid" $value) }}
            - {{ printf "--%s=%v" $name $value | quote }}
            {{- end }}
            {{- end }}
          env:
            - {name: STARSD_HOST, value: "::"}
            {{- if .Values.modelCache }}
            - {name: HF_HOME, value: /model-cache}
            {{- end }}
            {{- with .Values.hfTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: drafts, containerPort: 7400}
            - {name: http, containerPort: 7401}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupTimeoutSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.modelCache }}
            - {name: model-cache, mountPath: /model-cache}
            {{- end }}
            {{- if $hasState }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- if .Values.keys.secretName }}
            # The whole Secret, not a subPath, so that a changed tenant shows without a restart.
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.modelCache }}
        - {{ merge (dict "name" "model-cache") . | toJson }}
        {{- end }}
        {{- with .Values.keys.secretName }}
        - name: keys
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
