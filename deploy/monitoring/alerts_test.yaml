# promtool test rules alerts_test.yaml
# In each case the fleet is healthy for an hour, and then it is not.
rule_files: [alerts.yaml]
tests:
  - name: a replica stops answering
    interval: 1m
    input_series:
      - {series: 'up{job="starsd",instance="a"}', values: 1x60 0x30}
    alert_rule_test:
      - {alertname: StarSDReplicaDown, eval_time: 59m, exp_alerts: []}
      - alertname: StarSDReplicaDown
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd, instance: a}
            exp_annotations:
              summary: a does not answer. Its sessions have moved, or have n-gram drafts.

  - name: one engine restarts under a new name, which is fine, and later one falls silent
    interval: 1m
    input_series:
      - {series: 'starsd:num_engines{job="starsd"}', values: 2x90}
      - {series: 'starsd:engine_silent_seconds{job="starsd",engine="old"}', values: 0x10 60+60x9 stale}
      - {series: 'starsd:engine_steps_total{job="starsd",engine="old"}', values: 5x20 stale}
      - {series: 'starsd:engine_silent_seconds{job="starsd",engine="new"}', values: _x12 0x78}
      - {series: 'starsd:engine_steps_total{job="starsd",engine="new"}', values: _x12 5x78}
      - {series: 'starsd:engine_silent_seconds{job="starsd",engine="cut"}', values: 0x60 60+60x9 stale}
      - {series: 'starsd:engine_steps_total{job="starsd",engine="cut"}', values: 5x70 stale}
    alert_rule_test:
      - {alertname: StarSDEngineMissing, eval_time: 30m, exp_alerts: []}
      - {alertname: StarSDEngineMissing, eval_time: 59m, exp_alerts: []}
      - alertname: StarSDEngineMissing
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd}
            exp_annotations:
              summary: starsd hears fewer engines than it did. One is cut off, idle or gone.

  - name: half of the drafts come late, and acceptance falls with them
    interval: 1m
    input_series:
      - {series: 'starsd:engine_drafts_total{job="starsd",engine="a"}', values: 0+100x90}
      - {series: 'starsd:engine_misses_total{job="starsd",engine="a"}', values: 0+5x60 350+50x29}
      - {series: 'starsd:engine_accepted_tokens_total{job="starsd",engine="a"}', values: 0+200x60 12080+80x29}
    alert_rule_test:
      - {alertname: StarSDDraftsLate, eval_time: 59m, exp_alerts: []}
      - {alertname: StarSDAcceptanceFalling, eval_time: 59m, exp_alerts: []}
      - alertname: StarSDDraftsLate
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd}
            exp_annotations:
              summary: Over 30% of the drafts from starsd come too late. Check its load and the link.
      - alertname: StarSDAcceptanceFalling
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd}
            exp_annotations:
              summary: Engines on starsd commit a fifth fewer tokens a step than they did.

  - name: two services stop adding anything, but one of them has been paused
    interval: 1m
    input_series:
      - {series: 'starsd:num_paused_tenants{job="starsd"}', values: 0x150}
      - {series: 'starsd:engine_compared_drafts_total{job="starsd",engine="a"}', values: 0+100x150}
      - {series: 'starsd:engine_compared_accepted_tokens_total{job="starsd",engine="a"}', values: 0+100x60 6052+52x89}
      - {series: 'starsd:engine_alone_drafts_total{job="starsd",engine="a"}', values: 0+100x150}
      - {series: 'starsd:engine_alone_accepted_tokens_total{job="starsd",engine="a"}', values: 0+50x150}
      - {series: 'starsd:num_paused_tenants{job="starsd-b"}', values: 0x60 1x89}
      - {series: 'starsd:engine_compared_drafts_total{job="starsd-b",engine="a"}', values: 0+100x150}
      - {series: 'starsd:engine_compared_accepted_tokens_total{job="starsd-b",engine="a"}', values: 0+100x60 6050+50x89}
      - {series: 'starsd:engine_alone_drafts_total{job="starsd-b",engine="a"}', values: 0+100x150}
      - {series: 'starsd:engine_alone_accepted_tokens_total{job="starsd-b",engine="a"}', values: 0+50x150}
    alert_rule_test:
      - {alertname: StarSDAddsNothing, eval_time: 100m, exp_alerts: []}
      - alertname: StarSDAddsNothing
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd}
            exp_annotations:
              summary: starsd adds under 3% to its engines' tokens a step. `starsd top` shows why.

  - name: the disk fills
    interval: 1m
    input_series:
      - {series: 'starsd:failed_saves_total{job="starsd",instance="a"}', values: 0x20 1+1x20}
    alert_rule_test:
      - {alertname: StarSDSavingFails, eval_time: 22m, exp_alerts: []}
      - alertname: StarSDSavingFails
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: starsd, instance: a}
            exp_annotations:
              summary: a cannot write its --state-dir. A restart would lose recent answers.
