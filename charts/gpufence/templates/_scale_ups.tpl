{{/* What the policies need to know of a scale, and of its record. */}}

{{/* Of a Scale. */}}
{{- define "gpufence.cel.scalesUp" -}}
object.?spec.?replicas.orValue(0) > oldObject.?spec.?replicas.orValue(0)
{{- end -}}

{{- define "gpufence.cel.resizes" -}}
object.?spec.?replicas.orValue(0) != oldObject.?spec.?replicas.orValue(0)
{{- end -}}

{{/* Of a workload: the fields of its record of a scale-up. gpufence.admission.scale_ups has the format. */}}
{{- define "gpufence.cel.scaleUpOf" -}}
string({{ . }}.?metadata.?annotations[?'{{ include "gpufence.scaleUpAnnotation" . }}'].orValue('')).split(' ', 5)
{{- end -}}

{{/* Of a workload, and the replicas that the requester asks for. */}}
{{- define "gpufence.cel.hasTheirScaleUp" -}}
[{{ include "gpufence.cel.scaleUpOf" (first .) }}].exists(fields,
  size(fields) == 5 && fields[0] == string({{ last . }}) && fields[4] == request.userInfo.username)
{{- end -}}

{{/* Of a workload, and the replicas that the requester resizes it to. The webhook would have removed that record. */}}
{{- define "gpufence.cel.carriesOutAnothers" -}}
[{{ include "gpufence.cel.scaleUpOf" (first .) }}].exists(fields, size(fields) == 5
  && fields[0] == string({{ last . }}) && fields[2] == {{ first . }}.metadata.?uid.orValue('') && fields[4] != request.userInfo.username)
{{- end -}}

{{- define "gpufence.failedScaleMessage" -}}
someone else's scale to this size has failed, and gpufence cannot remove its record just now: try again, or remove the annotation {{ include "gpufence.scaleUpAnnotation" . }}
{{- end -}}

{{- define "gpufence.cel.isSoleCreator" -}}
{{ . }}.metadata.?annotations[?'{{ include "gpufence.soleCreatorAnnotation" . }}'].orValue('') == request.userInfo.username
{{- end -}}

{{/* Of a Deployment. It must hold wherever _is_at_rest in gpufence.admission.scale_ups does. */}}
{{- define "gpufence.cel.isAtRest" -}}
!{{ . }}.spec.?paused.orValue(false)
&& {{ . }}.?status.?replicas.orValue(0) == {{ . }}.?status.?updatedReplicas.orValue(0)
&& ({{ . }}.metadata.generation == 1 || {{ . }}.metadata.?annotations[?'deployment.kubernetes.io/revision'].orValue('1') == '1'
  || {{ . }}.?status.?conditions.orValue([]).exists(c, c.?reason.orValue('') == 'NewReplicaSetAvailable'))
{{- end -}}

{{- define "gpufence.cel.rolloutMessage" -}}
'in a rollout, a scale-up adds pods to old ReplicaSets too, which may be those of a colleague. gpufence cannot record '
+ 'that just now: try again. Or, if all those in use are yours, set the annotation '
+ '{{ include "gpufence.soleCreatorAnnotation" . }} to ' + request.userInfo.username
{{- end -}}
