# Prometheus rules. Each release of the service is a `job`, whose name must contain "starsd".
groups:
  - name: starsd
    rules:
      # A count, because an engine's name changes when it restarts.
      - record: job:starsd_active_engines:count
        expr: >-
          sum by (job) (min by (job, engine) (
            starsd:engine_silent_seconds and starsd:engine_steps_total > 0) < bool 300)
          or 0 * max by (job) (starsd:num_engines)
      - record: job:starsd_tokens_per_step:rate5m
        expr: >-
          1 + sum by (job) (rate(starsd:engine_accepted_tokens_total[5m]))
          / (sum by (job) (rate(starsd:engine_drafts_total[5m])) > 0)
      # These two are of the same sample of requests.
      - record: job:starsd_tokens_per_step_with:rate5m
        expr: >-
          1 + sum by (job) (rate(starsd:engine_compared_accepted_tokens_total[5m]))
          / (sum by (job) (rate(starsd:engine_compared_drafts_total[5m])) > 0)
      - record: job:starsd_tokens_per_step_without:rate5m
        expr: >-
          1 + sum by (job) (rate(starsd:engine_alone_accepted_tokens_total[5m]))
          / (sum by (job) (rate(starsd:engine_alone_drafts_total[5m])) > 0)

      - alert: StarSDReplicaDown
        expr: up{job=~".*starsd.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its sessions have moved, or have n-gram drafts."
      - alert: StarSDEngineMissing
        expr: job:starsd_active_engines:count < quantile_over_time(0.5, job:starsd_active_engines:count[1h])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} hears fewer engines than it did. One is cut off, idle or gone."
      - alert: StarSDDraftsLate
        expr: >-
          sum by (job) (rate(starsd:engine_misses_total[5m]))
          / sum by (job) (rate(starsd:engine_drafts_total[5m])) > 0.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 30% of the drafts from {{ $labels.job }} come too late. Check its load and the link."
      - alert: StarSDAcceptanceFalling
        expr: job:starsd_tokens_per_step:rate5m < 0.8 * avg_over_time(job:starsd_tokens_per_step:rate5m[6h])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Engines on {{ $labels.job }} commit a fifth fewer tokens a step than they did."
      - alert: StarSDAddsNothing
        expr: >-
          job:starsd_tokens_per_step_with:rate5m / job:starsd_tokens_per_step_without:rate5m < 1.03
          and max by (job) (starsd:num_paused_tenants) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} adds under 3% to its engines' tokens a step. `starsd top` shows why."
      - alert: StarSDSavingFails
        expr: increase(starsd:failed_saves_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its --state-dir. A restart would lose recent answers."
