{{ include "gpufence.server" (dict "root" . "component" "webhook" "command" (list "webhook") "values" .Values.webhook) }}
